base: "../small.yaml"
inner_lr: 0.125

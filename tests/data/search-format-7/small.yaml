env: MetaPointGoalEnv
n_itr: 1
meta_batch_size: 2
rollouts_per_meta_task: 2
max_path_length: 2
hidden_sizes: [3]
threads: 1
snapshot_mode: none

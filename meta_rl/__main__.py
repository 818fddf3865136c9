from meta_rl.cli.commands import main

main()

from meta_rl.app.cli import main

main()

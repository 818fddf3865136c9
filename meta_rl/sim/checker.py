def check_env(): pass

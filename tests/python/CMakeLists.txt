shardwright_pytest(python)

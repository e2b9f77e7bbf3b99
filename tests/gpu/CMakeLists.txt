shardwright_pytest(gpu)

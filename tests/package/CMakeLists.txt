shardwright_pytest(package)

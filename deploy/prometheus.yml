# Scrapes a run that was started with --metrics-port 9464. The coordinator serves every rank's figures.
scrape_configs:
  - job_name: shardwright
    scrape_interval: 5s
    # The run's own file, or a copy of $SHARDWRIGHT_TOKEN if the run was given one.
    authorization:
      credentials_file: /data/runs/gpt2/job.token
    # On Kubernetes, shardwright-0.shardwright:9464.
    static_configs:
      - targets: ["node1:9464"]
    # Leave these two out for a run in the clear: one that listens on loopback, or has --no-tls.
    scheme: https
    tls_config: {ca_file: /data/runs/gpt2/tls.crt, server_name: shardwright}

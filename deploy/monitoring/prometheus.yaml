# Scrape every Ray pod of the namespace. Mount the secret ray-token at /etc/ray-token.
# Elsewhere than Kubernetes, list each machine's port 8080 under static_configs instead.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: ray
    authorization:
      credentials_file: /etc/ray-token/auth_token
    kubernetes_sd_configs:
      - role: pod
        namespaces: {own_namespace: true}
    relabel_configs:
      - source_labels:
          - __meta_kubernetes_pod_label_ray_io_is_ray_node
          - __meta_kubernetes_pod_container_port_name
        regex: yes;metrics
        action: keep
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod

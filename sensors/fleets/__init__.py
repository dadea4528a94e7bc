"""The GPUs of other machines, through dcgm-exporter and Prometheus."""

self-hosted-runner:
  labels: [a2a3, a5, cuda]

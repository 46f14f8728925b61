"""What every op needs of torch: autograd, registration, checks and records."""

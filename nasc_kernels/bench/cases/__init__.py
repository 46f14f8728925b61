"""What is measured: graphs, layers and the unfused contenders."""

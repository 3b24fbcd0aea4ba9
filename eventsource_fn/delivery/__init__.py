"""The values that pass between the engine and the brokers and shims."""

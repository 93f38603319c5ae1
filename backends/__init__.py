"""The backends. Each is a package that satisfies `tilec.variant.Backend`."""

"""What planning for Blackwell adds to planning for Hopper. It is compiled and simulated, not run on hardware."""

"""Facts about a program or a grid, which passes and both backends share. Nothing here changes the IR."""

"""The built-in modules. Each declares its arrays and calls a function of `fnet.layers`."""

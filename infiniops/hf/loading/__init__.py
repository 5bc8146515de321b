"""Loading through `transformers`' quantizer interface, for `from_pretrained` and for `hf.load` alike.

`quantizer` receives the calls of `from_pretrained`, and passes them to a `loader`. `transformers` loads every tensor
but the linear layers' weights, on the CPU. Those stay memory-mapped in the `checkpoint` until `layers` moves them, one
at a time, to the devices that `placement` gives.
"""

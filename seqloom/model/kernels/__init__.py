"""Hand-tuned CPU and GPU forms of the model's operations. Each is tested against the plain torch one.

`linear`, `dropout`, `norm`, `attention` and `chunked_loss` are what the model calls, and they choose the kernel.
`setup` turns on the ones that training must ask for.
"""

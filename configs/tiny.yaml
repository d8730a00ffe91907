# For tests: trains in seconds, on the synthetic corpus unless data.train is set.
data: {train: synthetic, vocab_size: 1000}
model: {d_model: 64, heads: 4, d_ff: 128, encoder_layers: 2, decoder_layers: 2, dropout: 0.1}
train: {steps: 200, batch_tokens: 512, lr: 5.0e-3, warmup: 40, eval_every: 100, save_every: 100}

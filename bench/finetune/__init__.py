"""What a residual curve is worth on a frozen pretrained model, beside biases and LoRA."""

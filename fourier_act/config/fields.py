"""The fields of a configuration that select an activation."""

MODEL = "model"  # the level that may hold the others
NAME, KEYS, WIDTH = FIELDS = ("ffn_activation", "ffn_activation_config", "ffn_hidden_size")
DEFAULT = "silu"

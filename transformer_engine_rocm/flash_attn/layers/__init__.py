"""Of FlashAttention's layers, the rotary embedding."""

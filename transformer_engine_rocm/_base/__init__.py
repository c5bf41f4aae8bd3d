"""What every other part may import. It imports none of them."""

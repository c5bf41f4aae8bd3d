"""Calls as models make them: padded, with odd heads, in fp32, and under structured masks."""

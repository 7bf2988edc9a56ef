"""Times Troupe, SGLang and vLLM from outside in one way, and compares them."""

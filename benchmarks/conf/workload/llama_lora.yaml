target: ../tests/cases/real.py:llama_lora

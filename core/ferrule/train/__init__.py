"""Fine-tuning: LoRA adapters on a model as it is stored."""

path: Qwen/Qwen3-0.6B
revision: null
precision: auto
chat_template: false

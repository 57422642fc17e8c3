path: HuggingFaceTB/SmolLM2-360M
revision: null
precision: auto
chat_template: false

path: HuggingFaceTB/SmolLM2-135M
revision: null
precision: auto
chat_template: false

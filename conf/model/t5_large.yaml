path: google-t5/t5-large
revision: null
precision: auto
chat_template: false

path: google-t5/t5-small
revision: null
precision: auto
chat_template: false

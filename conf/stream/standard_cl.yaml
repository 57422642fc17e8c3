name: standard_cl
source: long_sequence
orders:
  - [dbpedia, amazon, yahoo, agnews]
  - [dbpedia, amazon, agnews, yahoo]
  - [yahoo, amazon, agnews, dbpedia]

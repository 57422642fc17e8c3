# Other papers number these orders 4 to 6.
name: long_seq
source: long_sequence
orders:
  - [mnli, cb, wic, copa, qqp, boolqa, rte, imdb, yelp, amazon, sst-2, dbpedia, agnews, multirc, yahoo]
  - [multirc, boolqa, wic, mnli, cb, copa, qqp, rte, imdb, sst-2, dbpedia, agnews, yelp, amazon, yahoo]
  - [yelp, amazon, mnli, cb, copa, qqp, rte, imdb, sst-2, dbpedia, agnews, yahoo, multirc, boolqa, wic]

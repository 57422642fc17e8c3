# O-LoRA's own files, for the first three tasks of the order whose logs its authors published.
name: olora
source: olora
orders:
  - [yelp, amazon, mnli]

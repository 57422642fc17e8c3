name: demo
source: demo
orders:
  - [animal, place, mood]
  - [place, mood, animal]
  - [mood, animal, place]

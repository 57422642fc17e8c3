name: travel
path: tasks
tasks:
  capitals:
    instruction: Name the capital of this country.
    metric: exact_match
  reviews:
    instruction: Is this review good or bad?
    template: "Review: {text}"
orders:
  - [reviews, capitals]
  - [capitals, reviews]

# Multi30k English to German from the Hugging Face hub (Elliott et al. 2016; for non-commercial use).
preset: small
data:
  train: {dataset: bentrevett/multi30k, source: en, target: de}
  valid: {dataset: bentrevett/multi30k, source: en, target: de}

# WMT14 English to German from the Hugging Face hub, validated on newstest2013.
preset: base
data:
  train: {dataset: wmt/wmt14, subset: de-en, source: translation.en, target: translation.de}
  valid: {dataset: wmt/wmt14, subset: de-en, source: translation.en, target: translation.de}

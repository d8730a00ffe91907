# WMT19 Chinese to English from the Hugging Face hub. The scripts share few pieces, so each has its own.
preset: base
data:
  train: {dataset: wmt/wmt19, subset: zh-en, source: translation.zh, target: translation.en}
  valid: {dataset: wmt/wmt19, subset: zh-en, source: translation.zh, target: translation.en}
  vocabulary: separate
  vocab_size: 32000
  deduplicate: true

"""What Eole, fairseq, Marian, Sockeye and Seq2SeqTrainer call our settings, for the answer to an unknown key."""

_ACCUMULATION = "gradient accumulation is automatic: set train.batch_tokens, the target tokens in a whole update"
_DECODING = "that is an option of `seqloom translate`, not of a run"

_NAMES_BY_KEY = {
    "out": "output_dir save_dir model_path save_model model_dir",
    "data.train.source": "path_src train_src train_sets train_file",
    "data.train.target": "path_tgt train_tgt",
    "data.valid": "valid_sets validation_file validation_source validation_target eval_dataset valid_subset",
    "data.vocab_size": "src_vocab_size tgt_vocab_size dim_vocabs num_words",
    "data.vocabulary": "share_vocab shared_vocab joined_dictionary",
    "data.max_length": "src_seq_length tgt_seq_length max_source_length max_target_length max_seq_len "
    "max_source_positions max_target_positions",
    "model.init": "model_name_or_path pretrained_model finetune_from_model",
    "model.d_model": "hidden_size dim_emb encoder_embed_dim decoder_embed_dim transformer_model_size word_vec_size",
    "model.d_ff": "transformer_ff transformer_dim_ffn encoder_ffn_embed_dim decoder_ffn_embed_dim intermediate_size "
    "transformer_feed_forward_num_hidden",
    "model.heads": "num_heads num_attention_heads transformer_heads encoder_attention_heads decoder_attention_heads "
    "transformer_attention_heads",
    "model.encoder_layers": "layers num_layers enc_layers enc_depth",
    "model.decoder_layers": "dec_layers dec_depth num_decoder_layers",
    "model.tie_embeddings": "share_embeddings share_all_embeddings tied_embeddings_all tie_word_embeddings "
    "weight_tying_type",
    "model.dropout": "transformer_dropout dropout_rate",
    "train.steps": "train_steps max_steps max_update max_updates after_batches",
    "train.minutes": "max_seconds stop_time_hours",
    "train.batch_tokens": "batch_size max_tokens mini_batch mini_batch_words per_device_train_batch_size",
    "train.lr": "learning_rate learn_rate initial_learning_rate",
    "train.schedule": "lr_scheduler lr_scheduler_type decay_method learning_rate_scheduler_type",
    "train.warmup": "warmup_steps warmup_updates warmup_ratio lr_warmup learning_rate_warmup",
    "train.optimizer": "optim",
    "train.betas": "adam_betas adam_beta1 adam_beta2 optimizer_params",
    "train.eps": "adam_eps adam_epsilon",
    "train.clip": "max_grad_norm clip_norm gradient_clipping gradient_clipping_threshold",
    "train.label_smoothing": "label_smoothing_factor",
    "train.patience": "early_stopping early_stopping_patience max_num_checkpoint_not_improved",
    "train.best_by": "metric_for_best_model best_checkpoint_metric early_stopping_criteria optimized_metric "
    "valid_metrics",
    "train.ema": "average_decay ema_decay exponential_smoothing",
    "train.log_every": "logging_steps report_every log_interval disp_freq",
    "train.eval_every": "eval_steps valid_steps valid_freq validate_interval_updates",
    "train.save_every": "save_steps save_checkpoint_steps save_freq save_interval_updates checkpoint_interval",
    "train.keep_checkpoints": "save_total_limit keep_checkpoint keep_interval_updates keep_last_params",
    "train.from": "train_from restore_file resume_from_checkpoint",
    "hardware.precision": "fp16 bf16 amp use_amp mixed_precision compute_dtype model_dtype",
    "hardware.checkpoint_activations": "gradient_checkpointing use_ckpting",
    "hardware.compile": "torch_compile",
    "hardware.deepspeed_config": "deepspeed",
    "wandb.project": "wandb_project",
}
_NAMES_BY_ADVICE = {
    _ACCUMULATION: "gradient_accumulation_steps accum_count update_freq optimizer_delay update_interval",
    "a run's length is train.steps or train.minutes": "epochs num_train_epochs max_epoch after_epochs max_num_epochs",
    "the launcher chooses the GPUs, as in `accelerate launch -m seqloom train`": "world_size gpu_ranks devices",
    _DECODING: "beam beam_size num_beams lenpen length_penalty",
}

_ANSWERS = {name: f"did you mean {key}?" for key, names in _NAMES_BY_KEY.items() for name in names.split()}
_ANSWERS |= {name: advice for advice, names in _NAMES_BY_ADVICE.items() for name in names.split()}


def answer_for(key: str) -> str | None:
    """What to tell a user who typed a peer's name, in any section and with dashes or underscores."""
    return _ANSWERS.get(key.rpartition(".")[2].replace("-", "_").lstrip("_"))

"""The arguments of Megatron that a run can change when it resumes, and still train as before.

A `*` stands for any text. Some names are those of earlier releases, or of Megatron-Bridge.
"""

import re

# The model's own flags are printed from its architecture.
_MODEL = """
    account_for_* activation_func_* add_bias_linear add_position_embedding add_qkv_bias
    apply_layernorm_1p apply_residual_connection_post_layernorm attention_latent_norm_epsilon
    attention_output_gate attn_logit_softcapping beta_fast beta_slow csa_compress_* csa_window_size
    decoder_num_layers dsa_indexer_head_dim dsa_indexer_k_norm_* dsa_indexer_kpool* dsa_indexer_mode
    dsa_indexer_n_heads dsa_indexer_ro* dsa_indexer_scoring_relu dsa_indexer_*topk*
    enable_mhc_connections encoder_num_layers experimental_attention_variant ffn_hidden_size gdp_*
    glu_linear_offset group_query_attention heterogeneous_layers_* hidden_size hybrid_*
    is_hybrid_model kv_channels kv_lora_rank layernorm_* linear_* make_vocab_size_divisible_by
    mamba_* max_position_embeddings mhc_* moe_apply_probs_on_input moe_ffn_hidden_size
    moe_latent_size moe_layer_freq moe_num_hash_layers moe_router_enable_expert_bias
    moe_router_group_topk moe_router_num_groups moe_router_pre_softmax moe_router_score_function
    moe_router_topk* moe_shared_expert_* moe_shortcut_* moe_use_norm_before_up_proj mrope_section
    mscale* mtp_hybrid_override_pattern mtp_num_layers mtp_use_repeated_layer
    multi_latent_attention mup_* no_rope_freq norm_epsilon normalization num_attention_heads
    num_experts num_labels num_layers num_query_groups openai_gelu original_max_position_embeddings
    output_projection_* pad_vocab_size padded_vocab_size position_embedding_type q_lora_rank
    qk_head_dim qk_l2_norm qk_layernorm qk_pos_emb_head_dim quick_geglu relative_attention_* rope_*
    rotary_* softmax_type spec squared_relu swiglu untie_embeddings_and_output_weights
    use_rope_scaling use_rotary_position_embeddings v_head_dim wide_residual_* window_* yarn_*
"""
_LAYOUT = """
    *_parallel_size *_parallel_sizes *_pipeline_num_layers *gtp_* *tensor_parallel_num_*
    *_sharding_strategy *fsdp* *hsdp* *micro_batch_size *_cp_layout cp_comm_type
    dynamic_context_parallel microbatch_group_size_per_vp_stage mtp_standalone
    num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
    *num_distributed_optimizer_instances pipeline_model_parallel_* sequence_parallel
    use_distributed_optimizer use_layer_wise_* layer_wise_param_layout use_tp_pp_dp_mapping
    local_rank rank world_size max_seqlen_per_dp_cp_rank
"""
# These choose between ways to compute the same thing, which differ at most in their rounding.
_KERNELS = """
    *fusion* *fused* *fuser *overlap* *offload* *recompute* *cuda_graph* *nccl* *sharp* *_backend
    *grouped_* *_rng_tracker *_in_fp32 *_with_fp32_accumulation *fp32_local_accumulation align_*
    allow_transformer_engine apply_query_key_layer_scaling async_* *average_in_collective
    batch_invariant_* bf16 fp16 *bucket* cache_mla_latents checkpoint_activations
    clone_scatter_output_in_embedding create_separate_param_all_gather_groups
    defer_embedding_wgrad_compute delay_* deprecated_use_mcore_models deterministic_mode
    disable_bf16_reduced_precision_matmul disable_symmetric_registration distributed_*
    distribute_saved_activations empty_unused_memory_level enable_experimental
    external_gpu_device_mapping fake_process_group flash_* fp16_lm_cross_entropy
    gdn_conv_pad_alignment *gloo_process_groups
    grad_reduce_in_bf16 high_priority_* lazy_mpu_init logit_dtype manual_gc* mlp_chunks_* *deepep*
    moe_*_bwd_dtype moe_*_fwd_dtype moe_*dispatcher_* moe_ep_invariant_combine moe_hybridep_*
    moe_megakernel_backend_config moe_*_interleave_size moe_paged_stash* moe_router_dtype
    moe_router_padding_* moe_training_matches_inference moe_virtual_expert_load_balance
    mtp_loss_early_backward *persist_layer_norm onnx_safe params_dtype pin_* rmsnorm_impl
    scatter_gather_tensors_in_pipeline skip_sync_grad_norm_across_mp
    suggested_communication_unit_size symmetric_ar_type tp_comm_* train_sync_interval
    transformer_impl triton_autotune_* use_flash_attn use_legacy_models use_mamba_mem_eff_path
    use_ring_exchange_p2p use_te_activation_func wgrad_deferral_limit
"""
# A run that resumes has its weights already, and its progress is in the checkpoint.
_START = """
    *init_method* data_parallel_random_init init_model_with_meta_device perform_initialization
    use_cpu_initialization moe_upcycling_granularity moe_use_upcycling dsa_reset_indexer_on_load
    consumed_* skipped_train_samples iteration curr_iteration do_train do_valid do_test
    num_floating_point_operations_so_far *_opt_param_scheduler lr_decay_steps lr_warmup_steps
    wd_incr_steps wsd_decay_steps num_epochs
"""
# The user brings the data, and says what to save, log, evaluate and watch.
_SURROUNDINGS = """
    *_path *_dir split mock_data mmap_bin_files dataloader_defer_* dataloader_fast_*
    create_attention_mask_in_dataloader mid_level_dataset_surplus num_dataset_builder_threads
    *_workers encoder_seq_length *tokenizer* tiktoken_* special_tokens vocab_* merge_file
    chat_template trust_remote_code use_gigatoken *msc* yaml_cfg
    *ckpt* save save_* load no_save_* no_load_* finetune pretrained_checkpoint *checkpoint_args
    distrib_optim_* non_persistent_* replication* verify_integrity
    *eval_* *validation* skip_train test_mode exit_* adlr_* *log_* *logging* *logger* tensorboard_*
    tensor_metrics wandb_* app_tag_* otel_* *profile* record_* nvtx_ranges barrier_with_L1_time
    dump_* moe_routing_trace_* flight_recorder_* *straggler* run_workload_inspector_server check_*
    gpu_sniff_test_interval inprocess_* *ft_package calc_ft_timeouts ft_* fault_injector_*
    error_injection_* rerun_mode result_rejected_tracker_filename spiky_loss_factor timers
"""
# These act only in other programs, or with a switch that is itself refused or named.
_DETAILS = """
    *inference* *chunked_prefill *host kv_cache_management_mode max_tokens_to_oom
    num_speculative_tokens offset_sampling_seed_by_dp_rank static_kv_memory_pointers
    use_legacy_static_engine bert_* output_bert_embeddings decoder_seq_length mask_* sample_rate
    short_seq_prob indexer_* query_in_block_prob retriever_* retro_* classes_fraction
    data_per_class_fraction dino_* head_lr_mult img_* iter_per_epoch num_channels num_classes
    patch_dim swin_backbone_type vision_backbone_type vision_pretraining* batch_size warmup
    optimizer decoupled_weight_decay *muon* lion_* sgd_momentum soap_* store_param_remainders
    use_precision_aware_optimizer main_*_dtype exp_avg*_dtype
    fp4_* *fp8_* *mxfp8* *_use_quantization *_in_bf16 *_layers_bf16 dsa_indexer_*_dtype
    rl_* grpo_* langrl_* refit_* logits_save_* logits_load_decode_threads logits_load_ignore_*
    logits_load_*alpha logits_load_prefetch_factor fim_*rate fim_*_token fim_no_prefix
    fim_split_sample sft_* varlen_* moe_token_drop_policy moe_pad_expert_input_to_capacity
"""

_NAMES = f"{_MODEL} {_LAYOUT} {_KERNELS} {_START} {_SURROUNDINGS} {_DETAILS}".split()
_PATTERN = re.compile("|".join(name.replace("*", ".*") for name in _NAMES))


def has(name: str) -> bool:
    return bool(_PATTERN.fullmatch(name))

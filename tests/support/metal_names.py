"""What is known of Apple's Metal library from sources other than the installed PyTorch.

"MLX" paths are under mlx/backend/metal/kernels in the mlx-metal 0.32.5 wheel. Numbers are sections of the Metal Shading
Language Specification, read in a third party's transcription of an edition whose 6.7 is "SIMD-Group Matrix Functions".
"""

# Names that PyTorch's installed Metal does not use: the form that was checked, and where. Add a row only after reading
# the source, and make the simulator's header agree with it.
ATTESTED = {
    "#include <metal_tensor>": ("under Metal 4.0", "MLX gated_delta_nax_ops.h"),
    ".get_capacity": ("a cooperative tensor's slots in this lane", "MLX steel/gemm/kernels/steel_gemm_thin_nax.h"),
    ".get_destination_cooperative_tensor": ("<LeftOperand, RightOperand, C>()", "MLX steel/attn/nax.h"),
    ".get_left_input_cooperative_tensor": ("<L, R, C>()", "MLX steel/attn/nax.h"),
    ".get_multidimensional_index": ("(slot)", "MLX steel/gemm/kernels/steel_gemm_thin_nax.h"),
    ".get_right_input_cooperative_tensor": ("<L, R, C>()", "MLX steel/attn/nax.h"),
    ".run": ("matmul2d's, on three cooperative tensors", "MLX steel/attn/nax.h"),
    "[[function_constant]]": ("on a program-scope `constant` scalar", "MLX sdpa_vector.h"),
    "MAXFLOAT": ("the largest finite float", "6.5"),
    "M_LN2_F": ("a float", "6.5; MLX steel/attn/kernels/steel_attention.h"),
    "M_LOG2E_F": ("a float", "6.5; MLX steel/attn/kernels/steel_attention.h"),
    "all": ("bool (boolN)", "6.4"),
    "any": ("bool (boolN)", "6.4"),
    "clamp": ("T (T x, T low, T high), for reals and integers", "6.2, 6.3; MLX fp_quantized_nax.h"),
    "clz": ("uint (uint)", "6.3; PyTorch 2.16 c10/metal/float8.h"),
    "execution_simdgroup": ("matmul2d's scope", "MLX steel/attn/nax.h"),
    "fmod": ("(float, float)", "6.5; MLX binary_ops.h"),
    "make_filled_simdgroup_matrix": ("<T, Cols>(T value)", "6.7.1; MLX gated_delta_update.h"),
    "matmul2d": ("<descriptor, Scope>", "MLX steel/attn/nax.h"),
    "matmul2d_descriptor": ("(m, n, k, transpose_left, transpose_right, relaxed, mode)", "MLX steel/attn/nax.h"),
    "mem_flags::mem_device": ("a barrier's flag", "6.9.1; MLX cross_entropy.h"),
    "precise::exp2": ("(float)", "6.5; custom kernels for MLX in public repositories"),
    "precise::log2": ("(float)", "6.5; MLX unary_ops.h"),
    "precise::tanh": ("(float)", "6.5; MLX unary_ops.h"),
    "remove_addrspace_t": ("<decltype(cooperative tensor)>", "MLX steel/attn/nax.h"),
    "rint": ("(float)", "MLX unary_ops.h"),
    "simd_all": ("bool (bool)", "6.9.2; MLX reduction/ops.h"),
    "simd_shuffle": ("T (T data, ushort lane)", "6.9.2; MLX scan.h"),
    "simdgroup_load": (
        "(thread simdgroup_matrix<T>&, const threadgroup or device T*, ulong per_row, ulong2 origin, bool transpose)",
        "6.7.1; MLX gated_delta_update.h",
    ),
    "simdgroup_store": (
        "(simdgroup_matrix<T>, threadgroup or device T*, ulong per_row, ulong2 origin, bool transpose)",
        "6.7.1; MLX gated_delta_update.h",
    ),
    "tensor": ("a template, which a local name may hide", "MLX steel/gemm/kernels/steel_gemm_thin_nax.h"),
    "ulong2": ("a vector", "6.7.1; MLX gated_delta_update.h"),
}

_TAKEN_BY_MLX = """
abs array atan2 atomic bool_constant ceil conditional_t copysign cos dextents dot dynamic_extent enable_if enable_if_t
execution_simdgroup exp fabs false_type fast floor fma fmax fmin is_convertible_v is_floating_point_v is_integral
is_integral_v is_signed_v is_unsigned_v log log2 os_log pow precise quad_sum remove_addrspace_t rint round select
signbit simd_shuffle_and_fill_up simd_shuffle_down simd_shuffle_up simdgroup_multiply sin sqrt tensor tensor_inline
uniform vec
"""
# Sections 6.2 to 6.9.
_IN_THE_SPECIFICATION = """
mix saturate sign smoothstep step absdiff addsat clz ctz extract_bits hadd insert_bits mad24 madhi madsat max3 median3
min3 mul24 mulhi popcount reverse_bits rhadd rotate subsat isnormal isordered isunordered acos acosh asin asinh atan
atanh cosh cospi divide exp10 fdim fmax3 fmedian3 fmin3 fmod fract frexp ilogb ldexp log10 modf nextafter powr sincos
sinh sinpi tan tanpi trunc determinant transpose cross distance distance_squared faceforward length length_squared
normalize reflect refract simd_active_threads_mask simd_ballot simd_broadcast_first simd_is_first simd_vote
"""
# Types, mostly of textures and samplers, that translators of shaders into Metal steer clear of.
_AVOIDED_BY_TRANSLATORS = """
access address array_ref bias compare_func component coord filter gradient2d gradient3d gradientcube level matrix mesh
min_lod_clamp mip_filter packed_vec sampler
"""
# Reported to have come with macOS 27.
_NEWER_THAN_THE_SIMULATOR = "bfloat16"

# Under `using namespace metal`, a global of the same name is ambiguous or joins the overloads.
IN_METAL_NAMESPACE = {
    *_TAKEN_BY_MLX.split(),
    *_IN_THE_SPECIFICATION.split(),
    *_AVOIDED_BY_TRANSLATORS.split(),
    *_NEWER_THAN_THE_SIMULATOR.split(),
}

import jax

pytest_plugins = ["fnet.testing.plugin", "pytester"]

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU would otherwise round to TF32

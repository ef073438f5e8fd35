from itcore.network.decoder cimport Decoder, DecoderTiles

cdef struct SearchOptions:
    float prior          # each row minimises |residual|^2 + prior |x|^2
    float max_step_norm
    float tolerance      # stop when the predicted reduction is below this fraction of the loss
    int max_evaluations
    const float* bounds  # (2, n_inputs): lower, then upper; NULL if unbounded

cdef Py_ssize_t get_search_scratch_size(const Decoder* decoder) noexcept nogil
cdef void optimize_latent(const Decoder* decoder, const DecoderTiles* tiles, const float* targets, float* x,
                          const float* selected, Py_ssize_t n_rows, SearchOptions options,
                          float* scratch) noexcept nogil

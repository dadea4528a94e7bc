"""Written by benchmarks/fit_constants.py. docs/fit.md gives the evidence."""

from gputop_llm.core.fit.estimate import Constants, Decode, Extras, Offloading, Prefill

CONSTANTS = {
    "llamacpp": Constants(
        decode=Decode(weights=1.042, hbm_weights=0, kv=1.092, arithmetic=2.789, layer_us=33.1),
        packed_prefill=Prefill(tensor=1.289, arithmetic=0.2615, scores=0.09366, unpacking=0, layer_us=0.6259),
        plain_prefill=Prefill(
            tensor=1.586, arithmetic=0.07034, scores=0.05632, unpacking=2.844, layer_us=1.155
        ),
        decode_range=1.14,
        hbm_decode_range=1.44,
        prefill_range=1.31,
        extras=Extras(
            router_us=37.4, recurrent_us=26.9, padding_tokens=81.8, routing_flops=98800000.0, scan_flops=24.7
        ),
        extras_decode_range=1.18,
        extras_prefill_range=1.39,
    ),
    "llamacpp-no-fa": Constants(
        decode=Decode(weights=1.042, hbm_weights=0, kv=2.339, arithmetic=2.789, layer_us=33.1),
        packed_prefill=Prefill(tensor=1.289, arithmetic=0.2615, scores=0.09366, unpacking=0, layer_us=0.6259),
        plain_prefill=Prefill(
            tensor=1.586, arithmetic=0.07034, scores=0.05632, unpacking=2.844, layer_us=1.155
        ),
        decode_range=1.14,
        hbm_decode_range=1.44,
        prefill_range=1.31,
        extras=Extras(
            router_us=37.4, recurrent_us=26.9, padding_tokens=81.8, routing_flops=98800000.0, scan_flops=24.7
        ),
        extras_decode_range=1.18,
        extras_prefill_range=1.39,
    ),
    "llamacpp-2024": Constants(
        decode=Decode(weights=1.092, hbm_weights=0.7349, kv=2.339, arithmetic=0, layer_us=90.76),
        packed_prefill=Prefill(
            tensor=1.586, arithmetic=0.07034, scores=0.05632, unpacking=2.844, layer_us=1.155
        ),
        plain_prefill=Prefill(
            tensor=1.586, arithmetic=0.07034, scores=0.05632, unpacking=2.844, layer_us=1.155
        ),
        decode_range=1.14,
        hbm_decode_range=1.18,
        prefill_range=1.41,
        extras=Extras(
            router_us=37.4, recurrent_us=26.9, padding_tokens=81.8, routing_flops=98800000.0, scan_flops=24.7
        ),
        extras_decode_range=1.18,
        extras_prefill_range=1.39,
    ),
    "exllamav2": Constants(
        decode=Decode(weights=1.042, hbm_weights=0, kv=1.092, arithmetic=2.789, layer_us=35.7),
        packed_prefill=Prefill(
            tensor=1.586, arithmetic=0.07034, scores=0.05632, unpacking=2.844, layer_us=1.155
        ),
        plain_prefill=Prefill(
            tensor=1.586, arithmetic=0.07034, scores=0.05632, unpacking=2.844, layer_us=1.155
        ),
        decode_range=1.16,
        hbm_decode_range=1.44,
        prefill_range=1.41,
        extras=Extras(
            router_us=37.4, recurrent_us=26.9, padding_tokens=81.8, routing_flops=98800000.0, scan_flops=24.7
        ),
        extras_decode_range=1.18,
        extras_prefill_range=1.39,
    ),
    "apple": Constants(
        decode=Decode(weights=1.042, hbm_weights=0, kv=7.769, arithmetic=5.54, layer_us=101.1),
        packed_prefill=Prefill(tensor=1.484, arithmetic=0, scores=0.03466, unpacking=3.566, layer_us=0),
        plain_prefill=Prefill(tensor=1.484, arithmetic=0, scores=0.03466, unpacking=3.566, layer_us=0),
        decode_range=1.54,
        hbm_decode_range=1.44,
        prefill_range=1.43,
        extras=Extras(
            router_us=37.4, recurrent_us=26.9, padding_tokens=15.7, routing_flops=0, scan_flops=24.7
        ),
        extras_decode_range=1.18,
        extras_prefill_range=1.39,
    ),
}
PIPELINE_OVERLAP = 0.7
DEEP_PIPELINE_OVERLAP = 0.2
OFFLOADING = Offloading(handover_us=97.5, copied_share=0.502, decode_range=1.4)
CALIBRATED_RANGE = 1.13

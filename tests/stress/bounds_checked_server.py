"""The `optstep` command, with every job's offsets bounds-checked before the kernel uses them.

The kernel does not check offsets, and a small overrun seldom crashes. Here it fails the call with INTERNAL.
"""

from optstep_server.cli import main
from optstep_server.rules import dense_kernel
from optstep_server.rules.dense_kernel import ABSENT, COEFFICIENT_ROW, GRADIENT_OPERAND, PARAMETER_OPERAND, STEP_OPERAND
from optstep_server.rules.dtype_conversion import BF16, F16, F32, F64, RAW
from optstep_server.rules.formulas import COEFFICIENT_COUNT

ITEM_SIZES = {F64: 8, F32: 4, F16: 2, BF16: 2, RAW: 1}
unchecked_assign_coefficient_rows, unchecked_run_jobs = dense_kernel.assign_coefficient_rows, dense_kernel.run_jobs


def check_spans(spans, buffer_bytes, buffer_name):
    end = 0
    for start, size in sorted(span for span in spans if span[0] != ABSENT):
        assert end <= start <= start + size <= buffer_bytes, f"a job overlaps another or overruns the {buffer_name}"
        end = start + size


def check_request_and_reply(jobs, request, reply):
    inputs, outputs = [], []
    for job in jobs:
        count = int(job["element_count"])
        operands = zip(job["input_offsets"], job["input_dtypes"], job["output_offsets"], strict=True)
        for operand, (input_offset, input_dtype, output_offset) in enumerate(operands):
            is_step = operand == STEP_OPERAND
            output_dtype = job["reply_dtype" if operand == PARAMETER_OPERAND else "slot_dtype"]
            assert input_offset == ABSENT or is_step or (input_dtype == RAW) == (job["slot_dtype"] == RAW)
            inputs.append((input_offset, 8 if is_step else count * ITEM_SIZES[input_dtype]))
            outputs.append((output_offset, 8 if is_step else count * ITEM_SIZES[output_dtype]))
    check_spans(inputs, len(request), "request")
    check_spans(outputs, len(reply), "reply")


def assign_coefficient_rows(jobs, step_counts, group_count, request, reply, *args):
    check_request_and_reply(jobs, request, reply)
    assert all(0 <= job["schema_index"] < len(step_counts) for job in jobs)
    assert all(
        0 <= job["group_index"] < group_count for job in jobs if job["input_offsets"][GRADIENT_OPERAND] != ABSENT
    )
    return unchecked_assign_coefficient_rows(jobs, step_counts, group_count, request, reply, *args)


def run_jobs(jobs, begin, end, store, buffer_indices, request, reply, job_metadata, coefficients, *args):
    check_request_and_reply(jobs, request, reply)
    if len(store):
        slots = [
            (offset, int(job["element_count"]) * ITEM_SIZES[job["slot_dtype"]])
            for job in jobs
            for offset in job["slot_offsets"]
        ]
        check_spans(slots, len(store) // 2, "store")
    assert len(job_metadata) == len(jobs)
    assert all(0 <= row < len(coefficients) // COEFFICIENT_COUNT for row in job_metadata[:, COEFFICIENT_ROW])
    return unchecked_run_jobs(
        jobs, begin, end, store, buffer_indices, request, reply, job_metadata, coefficients, *args
    )


if __name__ == "__main__":
    dense_kernel.assign_coefficient_rows, dense_kernel.run_jobs = assign_coefficient_rows, run_jobs
    main()

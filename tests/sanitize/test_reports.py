from tests.sanitize.reports import is_false, reports_in

LOG = """========= COMPUTE-SANITIZER
linear 2, torch.bfloat16, sm80
========= Invalid __global__ read of size 16 bytes
=========     at void fastops::gemm::sm80_kernel<fastops::bf16>(fastops::gemm::Job)+0xa3c0
=========     and is inside the nearest allocation at 0x7f64ee806200 of size 2,634 bytes
========= \n========= Invalid __global__ read of size 16 bytes
=========     at void fastops::gemm::sm80_kernel<fastops::bf16>(fastops::gemm::Job)+0xa3c0
=========     and is 7 bytes after the nearest allocation at 0x7f64ee806200 of size 2,634 bytes
========= \nrms_norm 0, torch.bfloat16, sm90
========= Uninitialized __global__ memory read of size 16 bytes
=========     at void fastops::norm_forward_kernel<fastops::bf16>(fastops::NormParams)+0x10
========= \n========= Error: process didn't terminate successfully
========= ERROR SUMMARY: 3 errors
"""


def test_only_a_partial_copy_counts_as_false():
    assert [is_false(report) for report in reports_in(LOG)] == [True, False, False, False]


def test_a_clean_log_has_no_reports():
    assert reports_in("========= COMPUTE-SANITIZER\nrelu 0\n========= ERROR SUMMARY: 0 errors\n") == []

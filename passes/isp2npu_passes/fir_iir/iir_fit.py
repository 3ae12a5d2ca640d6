"""Approximates a convolution by a horizontal filter, a vertical IIR cascade and a pointwise filter.

This is a CP decomposition of the kernel, whose vertical factors are constrained to be impulse
responses of cascaded first-order sections. The fit uses variable projection: L-BFGS optimizes the
sections and the horizontal filter, and the pointwise filter is solved by least squares.

Parallel sections would cancel each other, which 8-bit tensors cannot represent. A cascade of
low-pass sections has a bell-shaped response, which is centred by delaying its output by some rows.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from isp2npu.executor import apply_recurrence
from isp2npu_models.training.trainable_graph import MAX_POLE
from isp2npu_passes.fir_iir.candidates import Candidate, ConvolutionLayer, LowRankFactors, Structure
from isp2npu_passes.fir_iir.line_buffers import STATE_BYTES
from isp2npu_passes.fir_iir.spatial_svd import EXACT_TOLERANCE
from isp2npu_passes.fir_iir.statistics import (
    EPSILON,
    INPUT_DAMPING,
    SENSITIVITY_DAMPING,
    LayerStatistics,
    compute_cholesky_factor,
)

_MACS_PER_SECTION = 3
_MAX_SECTIONS = 3
"""Each section fits a centred kernel better, and adds a row of state and a requantization."""
_RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""Each rank needs a separate nonlinear fit, so they are spaced geometrically."""
_MAX_LOSS_RATIO = 0.9
"""Higher ranks are skipped once a rank leaves more than this fraction of the previous loss."""

_RANDOM_CASCADE_COUNT = 1500
"""The size of the random search that initializes the sections. More avoids more local minima."""
_INITIAL_PARAMETER_RANGES, _INITIAL_PARAMETER_OFFSETS = (3, torch.pi), (1, 0.8)
"""Random poles span tanh(-1) to tanh(2), which favours low-pass; the angle of (b0, b1) spans pi."""
_ALS_ROUNDS, _ALS_RIDGE = 15, 1e-3
"""Alternating least squares only initializes the fit, so it is short and well regularized."""
_LBFGS_ITERATIONS, _LBFGS_HISTORY = 80, 20
"""More of either converges further, and takes longer for each rank."""

_CANCELLATION_RIDGE = 1e-4
"""The penalty on each component's energy. It keeps components from growing only to cancel."""
_EXACT_FIT_RIDGE = 1e-14
"""The penalty of a second fit, for a kernel that may be exactly recursive."""
_EXACT_FIT_MARGIN = 1.5
"""A loss within this multiple of the penalty is mostly the penalty itself."""
_EXACT_LOSS = 100 * EXACT_TOLERANCE
"""A smaller relative loss counts as 0. An iterative fit is less precise than an SVD."""
_LOG_LOSS_FLOOR = 1e-13


def generate_iir_candidates(
    layer: ConvolutionLayer, statistics: LayerStatistics
) -> Iterator[Candidate]:
    """Yield the IIR candidates of `layer` that need smaller line buffers than its FIR kernel."""
    vertical, horizontal = layer.axes
    has_size_dependent_padding = (
        layer.node.attrs.get("auto_pad", "").startswith("SAME")
        and vertical.stride * horizontal.stride > 1
    )
    max_sections = min((vertical.span - 2) // STATE_BYTES, _MAX_SECTIONS)
    if layer.node.op != "Conv" or has_size_dependent_padding or max_sections < 1:
        return
    groups, out_channels, in_channels = layer.filters.shape[:3]
    fitter = _CascadeFitter(layer, statistics)
    for section_count in range(1, max_sections + 1):
        previous_loss = fitter.energy
        for rank in _RANKS:
            row_size = groups * rank * horizontal.output_size
            buffer_bytes = section_count * STATE_BYTES * row_size
            if rank > 2 * max(in_channels, out_channels):
                break
            if buffer_bytes >= layer.original.buffer_bytes:
                break
            loss, factors = fitter.fit_factors(rank, section_count)
            macs_per_input_row = in_channels * horizontal.kernel + _MACS_PER_SECTION * section_count
            column_macs = vertical.size * macs_per_input_row + vertical.output_size * out_channels
            yield Candidate(
                Structure.IIR_CASCADE,
                rank,
                layer.batch_size * row_size * column_macs,
                buffer_bytes,
                loss,
                lambda factors=factors: factors,  # type: ignore[misc]
                section_count,
            )
            if not loss:
                return
            if loss > _MAX_LOSS_RATIO * previous_loss:
                break
            previous_loss = loss


def _compute_coefficients(parameters: Tensor) -> Tensor:
    """Map unconstrained [section, 2, group, rank] to stable [section, (a, b0, b1), channel]."""
    poles, angles = parameters[:, 0], parameters[:, 1]
    return torch.stack([MAX_POLE * poles.tanh(), angles.cos(), angles.sin()], 1).flatten(2)


def _compute_impulse_responses(sections: Tensor, length: int) -> Tensor:
    """Return the cascade's impulse response after each section, as [section, channel, row]."""
    x, responses = torch.eye(length, 1, dtype=sections.dtype), []
    for a, b0, b1 in sections[..., None]:
        x = apply_recurrence(x, a, b0, b1)
        responses.append(x[..., 0])
    return torch.stack(responses)


def _normalize_rows(matrices: Tensor) -> Tensor:
    return matrices / (matrices.norm(dim=2, keepdim=True) + EPSILON)


class _CascadeFitter:
    """Fits one layer's kernel as a sum of products of a vertical, horizontal and pointwise part.

    The kernel is whitened, so that its squared error is the noise at the model's outputs, and
    normalized to an energy of 1. Rows count upwards from the kernel's last row.

    Attributes:
        energy: The whitened kernel's energy before normalization: the loss of a zero kernel.
    """

    def __init__(self, layer: ConvolutionLayer, statistics: LayerStatistics):
        self._layer = layer
        vertical, lags = layer.axes[0], torch.arange(len(statistics.row_autocorrelation))
        row_covariance = statistics.row_autocorrelation[(lags[:, None] - lags).abs()]
        self._row_factor = compute_cholesky_factor(row_covariance, INPUT_DAMPING)
        self._input_factor = compute_cholesky_factor(statistics.strip_covariances[1], INPUT_DAMPING)
        self._output_factor = compute_cholesky_factor(statistics.sensitivity, SENSITIVITY_DAMPING)
        self._tap_factor = self._row_factor[: vertical.span : vertical.dilation]
        kernel = layer.filters.permute(0, 3, 2, 4, 1).flatten(2, 3).flip(1)
        kernel = self._input_factor.mT[:, None] @ kernel @ self._output_factor[:, None]
        tap_covariance = self._tap_factor @ self._tap_factor.T
        self.energy = torch.einsum("gyio,yz,gzio", kernel, tap_covariance, kernel).item()
        self._kernel = kernel / max(self.energy, 1e-300) ** 0.5
        self._generator = torch.Generator().manual_seed(0)

    def fit_factors(self, rank: int, section_count: int) -> tuple[float, LowRankFactors]:
        """Return the predicted loss and the factors of the best cascade of this size."""
        horizontal, vertical = self._fit_unconstrained(rank)
        parameters, skipped_rows = self._initialize_sections(vertical, section_count)
        parameters, horizontal = (
            parameters.requires_grad_(),
            horizontal.contiguous().requires_grad_(),
        )
        for ridge in (_CANCELLATION_RIDGE, _EXACT_FIT_RIDGE):
            self._optimize_parameters(parameters, horizontal, skipped_rows, ridge)
            with torch.no_grad():
                loss, pointwise = self._solve_pointwise(parameters, horizontal, skipped_rows, ridge)
            # Only a kernel that may be exactly recursive is fitted to full precision.
            if loss > _EXACT_FIT_MARGIN * ridge:
                break
        factors = self._build_factors(
            parameters.detach(), horizontal.detach(), pointwise, skipped_rows
        )
        return loss.item() * self.energy * (loss.item() > _EXACT_LOSS), factors

    def _optimize_parameters(
        self, parameters: Tensor, horizontal: Tensor, skipped_rows: int, ridge: float
    ) -> None:
        """Minimize the logarithm of the loss over `parameters` and `horizontal`, in place."""
        optimizer = torch.optim.LBFGS(
            (parameters, horizontal),
            max_iter=_LBFGS_ITERATIONS,
            history_size=_LBFGS_HISTORY,
            line_search_fn="strong_wolfe",
        )

        def evaluate_objective() -> Tensor:
            optimizer.zero_grad()
            loss, _ = self._solve_pointwise(parameters, horizontal, skipped_rows, ridge)
            objective = (loss + _LOG_LOSS_FLOOR).log()
            objective.backward()
            return objective

        optimizer.step(evaluate_objective)

    def _compute_whitened_responses(self, parameters: Tensor, skipped_rows: int) -> Tensor:
        """Return the responses of cascades that start after `skipped_rows`: [group, rank, row]."""
        length = len(self._row_factor) - skipped_rows
        responses = _compute_impulse_responses(_compute_coefficients(parameters), length)[-1]
        return (responses @ self._row_factor[skipped_rows:]).unflatten(0, parameters.shape[2:])

    def _solve_pointwise(
        self, parameters: Tensor, horizontal: Tensor, skipped_rows: int, ridge: float
    ) -> tuple[Tensor, Tensor]:
        """Return the relative loss with the least-squares pointwise filter, and that filter."""
        vertical = self._compute_whitened_responses(parameters, skipped_rows)
        normal_matrix = (vertical @ vertical.mT) * (horizontal @ horizontal.mT)
        penalty = ridge * normal_matrix.diagonal(dim1=1, dim2=2) + EPSILON
        normal_matrix = normal_matrix + torch.diag_embed(penalty)
        correlation = torch.einsum(
            "gri,gyio,gry->gro", horizontal, self._kernel, vertical @ self._tap_factor.T
        )
        pointwise = torch.linalg.solve(normal_matrix, correlation)
        return (1 - (pointwise * correlation).sum()).clamp(min=0), pointwise

    def _fit_unconstrained(self, rank: int) -> tuple[Tensor, Tensor]:
        """Return the horizontal and whitened vertical CP factors, by alternating least squares."""
        tensor = torch.einsum("gyio,yz->gzio", self._kernel, self._tap_factor)
        modes = [
            torch.randn(len(tensor), rank, size, dtype=tensor.dtype, generator=self._generator)
            for size in tensor.shape[1:]
        ]
        for _ in range(_ALS_ROUNDS):
            for axis in (1, 2, 0):
                first, second = (
                    _normalize_rows(mode) for index, mode in enumerate(modes) if index != axis
                )
                normal_matrix = (first @ first.mT) * (second @ second.mT)
                normal_matrix = normal_matrix + _ALS_RIDGE * torch.eye(rank)
                correlation = torch.einsum(
                    "gra,gnab,grb->grn", first, tensor.movedim(1 + axis, 1), second
                )
                modes[axis] = torch.linalg.solve(normal_matrix, correlation)
        return _normalize_rows(modes[1]), modes[0]

    def _initialize_sections(self, vertical: Tensor, section_count: int) -> tuple[Tensor, int]:
        """Return the best random cascade for each vertical factor, and the rows that all skip."""
        shape = (section_count, 2, 1, _RANDOM_CASCADE_COUNT)
        parameters = (
            torch.rand(shape, dtype=vertical.dtype, generator=self._generator)
            * torch.tensor(_INITIAL_PARAMETER_RANGES)[:, None, None]
            - torch.tensor(_INITIAL_PARAMETER_OFFSETS)[:, None, None]
        )
        length = len(self._row_factor)
        responses = _compute_impulse_responses(_compute_coefficients(parameters), length)[-1]
        scores, best_cascades = [], []
        for skipped_rows in range(self._layer.axes[0].span):
            whitened = responses[:, : length - skipped_rows] @ self._row_factor[skipped_rows:]
            explained, indices = ((vertical @ whitened.T).square() / whitened.square().sum(1)).max(
                2
            )
            scores.append(explained.sum().item())
            best_cascades.append(indices)
        skipped_rows = max(range(len(scores)), key=scores.__getitem__)
        return parameters[:, :, 0, best_cascades[skipped_rows]].clone(), skipped_rows

    def _build_factors(
        self, parameters: Tensor, horizontal: Tensor, pointwise: Tensor, skipped_rows: int
    ) -> LowRankFactors:
        """Undo the whitening, and scale every intermediate tensor to a variance near 1."""
        in_channels, columns = self._layer.filters.shape[2], self._layer.filters.shape[4]
        sections = _compute_coefficients(parameters)
        responses = _compute_impulse_responses(sections, len(self._row_factor))
        output_std = (responses @ self._row_factor).norm(dim=2) + EPSILON
        input_std = torch.cat([torch.ones_like(output_std[:1]), output_std[:-1]])
        sections[:, 1:] *= (input_std / output_std)[:, None]

        norms = horizontal.norm(dim=2, keepdim=True) + EPSILON
        first = torch.linalg.solve_triangular(
            self._input_factor.mT, (horizontal / norms).mT, upper=True
        )
        first = first.mT.unflatten(2, (in_channels, 1, columns))
        gains = norms * output_std[-1].view_as(norms) * self.energy**0.5
        last = torch.linalg.solve_triangular(
            self._output_factor.mT, (pointwise * gains).mT, upper=True
        )
        cascade_dc_gain = (sections[:, 1:].sum(1) / (1 - sections[:, 0])).prod(0).view_as(norms)
        return LowRankFactors(
            first,
            last[..., None, None],
            dc_gain=last @ (first.sum((3, 4)) * cascade_dc_gain),
            sections=sections,
            newest_row=self._layer.axes[0].span - 1 - skipped_rows,
        )

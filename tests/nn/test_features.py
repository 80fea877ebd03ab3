import pytest
import torch

from tdtorch import nn


def test_features_are_centered_uncorrelated_and_fit_a_nonlinear_function():
    sample = torch.randn(3_000, 4) * torch.tensor([1e-3, 1, 50, 0]) + 7
    features = nn.RandomFeatures(sample, 200)(sample).double()
    covariance = features.T.cov()
    assert features.mean(0).abs().max() < 1e-3
    assert (covariance - covariance.diag().diag()).abs().max() < 0.01 * covariance.max()
    assert 0.2 < covariance.trace() < 1
    target = ((sample[:, :1] - 7) * 1e3).sin().double() * (sample[:, 1:2] - 7)
    residual = target - features @ torch.linalg.lstsq(features, target).solution
    assert residual.var() < 0.05 * target.var()


def test_whitening_the_weights_equals_whitening_the_batch():
    sample, weights = torch.randn(2, 100, 3), torch.randn(2, 4, 16)
    features = nn.RandomFeatures(sample, 16, seeds=[5, 6])
    expected = weights @ features(sample).mT
    torch.testing.assert_close(features.compute_weighted_sums(sample, weights), expected)
    alone = nn.RandomFeatures(sample[1:], 16, seeds=[6])
    assert torch.equal(alone(sample[1:])[0], features(sample)[1])


@pytest.mark.parametrize("sample", [torch.ones(5), torch.ones(1, 3), torch.full((4, 2), torch.nan)])
def test_invalid_sample_raises(sample):
    with pytest.raises(ValueError, match="the sample must be finite, with 2 axes"):
        nn.RandomFeatures(sample, 8)

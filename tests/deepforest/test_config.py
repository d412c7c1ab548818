from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.deepforest._config import DeepForestParameters, copy_parameters, create_schedule


def test_create_schedule_scales_steps_with_dataset_size():
    def count_steps(*shape):
        return create_schedule(DeepRandomForestClassifier(), "pixels", shape).n_steps

    assert 100 == count_steps(2, 1, 8, 8) < count_steps(100, 1, 8, 8) < count_steps(2000, 1, 8, 8)
    assert count_steps(10**6, 1, 8, 8) == 2000
    assert count_steps(900, 1, 8, 8) == count_steps(900, 1, 64, 64)
    assert count_steps(900, 1, 64, 64) > count_steps(900, 1, 28, 28, 28)


def test_copy_parameters_omits_fitted_attributes(small_forest, crops):
    forest = small_forest(max_depth=0).fit(*crops[:2])
    parameters = copy_parameters(forest)
    assert type(parameters) is DeepForestParameters
    assert vars(parameters).items() <= forest.get_params().items()

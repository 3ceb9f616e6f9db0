"""MindSpore's half of test_mindspore.py, run by an interpreter that has it, in the folder of the test's files."""

import pickle
from pathlib import Path

import mindspore.dataset as ds
from mindspore import mindrecord as mr


def by_reader(path):
    reader = mr.FileReader(path)
    rows = list(reader.get_next())
    reader.close()
    return rows


def iterated(dataset):
    return list(dataset.create_dict_iterator(num_epochs=1, output_numpy=True))


def by_dataset(path, **options):
    return iterated(ds.MindDataset(path, num_parallel_workers=1, **options))


def with_label(path, label):
    """Through the index. MindSpore 2.10's PKSampler repeats one row even of its own files, so it shows nothing."""
    page = mr.MindPage(path)
    page.category_field = "label"
    return page.read_at_page_by_name(str(label), 0, 100)


def write(name, rows, schema, *, shards=1, parallel=False):
    writer = mr.FileWriter(name, shards)
    writer.set_header_size(2**16)
    writer.set_page_size(2**15)
    writer.add_schema(schema, "test")
    for start in range(0, len(rows), 50):
        writer.write_raw_data(rows[start : start + 50], parallel)
    writer.commit()


def append(name, rows):
    writer = mr.FileWriter.open_for_append(name)
    writer.write_raw_data(rows)
    writer.commit()


def main():
    given = pickle.loads(Path("given.pickle").read_bytes())
    rows, schema = given["rows"], given["schema"]
    write("theirs/parallel", rows, schema, shards=2, parallel=True)
    write("theirs/linked", rows, schema, shards=3)
    write("theirs/appended", rows[:130], schema)
    append("theirs/appended", rows[130:])
    append("ours/appended", rows[130:])
    secret = mr.FileWriter("theirs/secret")
    mr.set_enc_key("0123456789abcdef")
    secret.set_header_size(2**14)
    secret.set_page_size(2**15)
    secret.add_schema(schema)
    secret.write_raw_data(rows[:1])
    secret.commit()
    mr.set_enc_key(None)
    mr.Cifar10ToMR("cifar10", "theirs/cifar10").transform()
    mr.Cifar100ToMR("cifar100", "theirs/cifar100").transform()
    mr.MnistToMR("mnist", "theirs/mnist").transform()
    mr.ImageNetToMR("labels.txt", "photos", "theirs/photos").transform()

    def decoded(path, column):
        rows = ds.MindDataset(path, shuffle=False, num_parallel_workers=1)
        return iterated(rows.map(ds.vision.Decode(), column, num_parallel_workers=1))

    results = {
        "reader": {name: by_reader(f"ours/{name}") for name in ("kinds0", "rows1", "appended", "sparse00")},
        "dataset": by_dataset("ours/rows0", shuffle=False),
        "kinds": by_dataset("ours/kinds0", shuffle=False, columns_list=given["kinds"]),
        "indexed": by_dataset("ours/rows0", shuffle=False, columns_list=["id", "text"]),
        "by class": with_label("ours/cifar10", 1),
        "cifar10": decoded("ours/cifar10", "data"),
        "mnist": decoded("ours/mnist_test.mindrecord", "data"),
        "photos": decoded("ours/photos", "image"),
    }
    Path("results.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main()

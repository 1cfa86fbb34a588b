// Uploads points of the line y = 2x + 1, fits a model to them and predicts, with nothing but
// stubs generated from api/. Run ./generate.sh first, and then: go run . [ADDRESS]
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"os"

	pb "example/fitdv1"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

const rows = 256
const model = `{"class_name": "Sequential",
	"config": {"layers": [{"class_name": "Dense", "config": {"units": 1}}]}}`

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// The header lists the tensors, and their bytes follow in chunks of about 1 MiB.
func upload(ctx context.Context, conn *grpc.ClientConn) string {
	x, y := make([]float32, rows), make([]float32, rows)
	for i := range x {
		x[i] = float32(i)/(rows/2) - 1
		y[i] = 2*x[i] + 1
	}
	var chunk bytes.Buffer
	check(binary.Write(&chunk, binary.LittleEndian, append(x, y...)))

	column := []*pb.TensorSpec{{Shape: []int64{rows, 1}}}
	raw := &pb.DatasetHeader_Raw{Raw: &pb.RawTensors{X: column, Y: column}}
	stream, err := pb.NewDatasetServiceClient(conn).UploadDataset(ctx)
	check(err)
	// If a Send fails, CloseAndRecv gives the reason.
	_ = stream.Send(&pb.UploadDatasetRequest{Header: &pb.DatasetHeader{Format: raw}})
	_ = stream.Send(&pb.UploadDatasetRequest{Chunk: chunk.Bytes()})
	response, err := stream.CloseAndRecv()
	check(err)
	return response.Dataset.Id
}

func fit(ctx context.Context, conn *grpc.ClientConn, dataset string) (job string) {
	events, err := pb.NewJobServiceClient(conn).Fit(ctx, &pb.FitRequest{
		Model:   &pb.ModelSource{Source: &pb.ModelSource_Json{Json: model}},
		Compile: &pb.CompileOptions{Optimizer: "sgd", Loss: "mse"},
		Data:    &pb.DataSource{Source: &pb.DataSource_DatasetId{DatasetId: dataset}},
		Epochs:  20, BatchSize: 4,
	})
	check(err)
	for {
		response, err := events.Recv()
		if err == io.EOF {
			return job
		}
		check(err)
		job = response.Event.JobId
		if epoch := response.Event.GetEpoch(); epoch != nil {
			fmt.Printf("epoch %d/%d: loss %.5f\n", epoch.Epoch+1, epoch.Epochs, epoch.Logs[0].Value)
		}
	}
}

func predict(ctx context.Context, conn *grpc.ClientConn, job string, x float64) float64 {
	tensors := &pb.Tensors{X: []*pb.Tensor{{Shape: []int64{1, 1}, Values: []float64{x}}}}
	response, err := pb.NewPredictionServiceClient(conn).Predict(ctx, &pb.PredictRequest{
		Model:    &pb.ModelSource{Source: &pb.ModelSource_JobId{JobId: job}},
		Data:     &pb.DataSource{Source: &pb.DataSource_Tensors{Tensors: tensors}},
		AsValues: true,
	})
	check(err)
	return response.Outputs[0].Values[0]
}

func main() {
	address, ctx := "127.0.0.1:50051", context.Background()
	if len(os.Args) > 1 {
		address = os.Args[1]
	}
	if token := os.Getenv("FITD_TOKEN"); token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}
	conn, err := grpc.Dial(address, grpc.WithInsecure())
	check(err)
	defer conn.Close()
	job := fit(ctx, conn, upload(ctx, conn))
	fmt.Printf("at 10: %.2f\n", predict(ctx, conn, job, 10))
}

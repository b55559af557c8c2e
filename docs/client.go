// Scores two ads for one visitor, over the Open Inference Protocol with binary tensors.
//
//	go run client.go SOCKET MODEL_NAME
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"math"
	"net"
	"net/http"
	"os"
	"strconv"
)

const jsonLength = "Inference-Header-Content-Length"

type request struct {
	inputs []map[string]any
	data   bytes.Buffer
}

func (r *request) describe(name, datatype string, rows, start int) {
	size := map[string]int{"binary_data_size": r.data.Len() - start}
	r.inputs = append(r.inputs, map[string]any{"name": name, "datatype": datatype, "shape": []int{rows}, "parameters": size})
}

// A single value is shared by all rows. An empty text is a missing value.
func (r *request) texts(name string, values ...string) {
	start := r.data.Len()
	for _, value := range values {
		binary.Write(&r.data, binary.LittleEndian, uint32(len(value)))
		r.data.WriteString(value)
	}
	r.describe(name, "BYTES", len(values), start)
}

// NaN is a missing value.
func (r *request) numbers(name string, values ...float64) {
	start := r.data.Len()
	binary.Write(&r.data, binary.LittleEndian, values)
	r.describe(name, "FP64", len(values), start)
}

func (r *request) send(client *http.Client, model string) ([]float64, error) {
	outputs := []map[string]any{{"name": "p", "parameters": map[string]bool{"binary_data": true}}}
	header, _ := json.Marshal(map[string]any{"inputs": r.inputs, "outputs": outputs})
	body := bytes.NewReader(append(header, r.data.Bytes()...))
	post, err := http.NewRequest("POST", "http://localhost/v2/models/"+model+"/infer", body)
	if err != nil {
		return nil, err
	}
	post.Header.Set(jsonLength, strconv.Itoa(len(header)))
	post.Header.Set("Authorization", "Bearer "+os.Getenv("CLICKLEAF_TOKEN"))
	reply, err := client.Do(post)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	answer, err := io.ReadAll(reply.Body)
	if err != nil || reply.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s (%v)", reply.Status, answer, err)
	}
	start, _ := strconv.Atoi(reply.Header.Get(jsonLength))
	p := make([]float64, (len(answer)-start)/8)
	return p, binary.Read(bytes.NewReader(answer[start:]), binary.LittleEndian, p)
}

func main() {
	dial := func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", os.Args[1]) }
	client := &http.Client{Transport: &http.Transport{DialContext: dial}}

	var r request
	for name, value := range map[string]string{"user": "u7", "segment": "s1", "country": "c0", "device": "phone", "site": "w2", "noise_code": ""} {
		r.texts(name, value)
	}
	r.numbers("age", 31)
	r.numbers("noise", math.NaN())
	r.texts("ad", "a1", "a2")
	r.texts("advertiser", "b3", "b0")
	r.texts("topic", "t4", "t9")
	r.numbers("price", 19.9, 54)
	p, err := r.send(client, os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(p)
}
